"""Loading a sample writes into memory that the data set keeps for the next epoch."""

from opscope.check.rules.dataset_modified.rule import DatasetModified

__all__ = ["DatasetModified"]
