"""The Textual interfaces."""
