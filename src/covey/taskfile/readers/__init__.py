"""One reader for each format, with a function that recognises its files and one that fills a TaskFile."""
