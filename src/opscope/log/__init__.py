"""The recording: its contract, which needs only the standard library, and its one reader."""
