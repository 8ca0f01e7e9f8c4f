"""Every setting, declared once: its type, default and help serve Python, the command line and configs."""
