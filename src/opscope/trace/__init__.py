"""The one data model, which every reader fills and every analysis reads."""
