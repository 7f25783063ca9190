"""What people read: messages, progress, tables and figures."""
