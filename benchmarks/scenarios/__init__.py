"""Small measurements of one behaviour each, such as overload, fair turns and a reload."""
