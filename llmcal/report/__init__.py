"""What people read: tables, plain words, plots and the HTML page."""
