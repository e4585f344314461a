"""What everything else stands on: errors, limits, statistics, results and the file format."""
