"""The GPU test of the engine, with this folder's `fresh` and `finished`."""

from tests.training.test_gpu import test_cache_training_and_resume_on_every_device

__all__ = ["test_cache_training_and_resume_on_every_device"]
