"""The settings of every node and of a run, and the graph that joins the nodes."""
