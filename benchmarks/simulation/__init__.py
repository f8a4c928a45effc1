"""The real job, session, client and journal, between simulated servers and a simulated trainer."""
