"""From a tensor to the bounded parts and summaries of it that the inspector shows."""
