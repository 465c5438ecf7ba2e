"""What writes each collective's steps."""
