"""Results for people and for programs: tables, JSON files and a page."""
