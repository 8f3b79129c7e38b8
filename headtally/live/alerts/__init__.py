"""Alerts and their durable delivery to sinks. `dispatcher.Dispatcher` is the entry point."""
