import pytest

from gpuworkers.scheduling.overload import retry_after


@pytest.mark.parametrize(
    ("calls", "rates", "workers", "seconds"),
    [
        (101, [10.0], 1, 2.6),
        (101, [5.0, 15.0], 13, 0.2),
        (175, [10.0], 1, 10.0),
        (101, [1e6], 1, 0.1),
        (101, [0.001], 1, 60.0),
        (101, [], 1, 1.0),
        (101, [], 0, 5.0),
    ],
)
def test_a_refused_caller_waits_until_a_quarter_of_the_limit_should_be_free(calls, rates, workers, seconds):
    assert retry_after(calls, 100, rates, workers) == seconds
