"""The self-contained HTML page, made of a summary, the explorer's panels and figures."""
