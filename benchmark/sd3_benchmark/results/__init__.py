"""Read results, and turn them into tables, figures and reports."""
