"""One folder for each kind of subject, with its adapter class, its cases and its laws."""
