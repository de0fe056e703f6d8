"""What the tests share: inputs, comparisons, ways to call an operation, and process groups."""
