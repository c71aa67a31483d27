"""The fuzzers are seeded and brief. For long random runs: `make test ARGS='tests/fuzz --hypothesis-profile long'`."""

from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=5000, derandomize=False, print_blob=True)
settings.load_profile("quick")
