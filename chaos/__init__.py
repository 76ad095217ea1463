"""Injects faults into training runs, and checks that none of them hangs a run or changes its result."""
