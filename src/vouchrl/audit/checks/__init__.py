"""The checks that a grader's audit is made of."""
