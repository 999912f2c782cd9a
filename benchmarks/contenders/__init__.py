"""Each library under test, as a function from a `Case` to a `Stepper`."""
