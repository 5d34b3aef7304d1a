"""The accuracy rule and the correctness cases, shared by the tests and the benchmark."""
