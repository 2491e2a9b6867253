"""Hand each operator to Python: to the user's `OpHook`, to the checker and to watch."""
