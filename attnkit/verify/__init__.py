"""The accuracy rule and the correctness matrix, shared by the tests, the benchmark and `lab.verify`."""
