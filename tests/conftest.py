import os

from hypothesis import HealthCheck, settings

# Accelerator and cloud libraries otherwise ask the cloud's metadata address who they are.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
