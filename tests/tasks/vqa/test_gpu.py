"""Runs the engine's GPU test with this folder's `fresh` and `finished` fixtures."""

from tests.training.test_gpu import test_cache_training_and_resume_on_every_device

__all__ = ["test_cache_training_and_resume_on_every_device"]
