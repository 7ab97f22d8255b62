"""What runs beside the model: it boots, reads arguments, calls the function and stores results."""
