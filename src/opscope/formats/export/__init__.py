"""Write a Trace in the formats of other tools.

Each format's module has `write(export, path)`, which adds what the user should know to
`export.notes`, and `may_replace(path)`, which tells whether what is there is of that format.
"""
