"""The environments that ship with vouchrl, and the environment built from a data file and its graders."""
