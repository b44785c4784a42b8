"""What each number format costs a model, on a text."""
