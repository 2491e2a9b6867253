"""opscope inside pytest and notebooks."""
