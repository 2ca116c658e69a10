"""The environments that we ship, and the one made of a data file and its graders."""
