"""Sample host memory, and trace its growth. `opscope run` imports the timer without torch."""
