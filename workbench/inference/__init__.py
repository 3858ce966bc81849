"""Using a trained model: evaluating, chatting and exporting."""
