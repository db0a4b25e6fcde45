"""Student-t noise."""
