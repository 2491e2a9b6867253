"""A trace cut down to what a viewer can hold, with every figure that remains still exact."""
