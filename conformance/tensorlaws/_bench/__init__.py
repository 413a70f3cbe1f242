"""What a subject costs over plain torch: `tensorlaws bench` and `asv_suite`."""
