"""Present runs: the HTML report and the summary over seeds."""
