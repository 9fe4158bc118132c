"""What is computed, with no word on how: tensors, the Op protocol, and a file for each operator."""
