"""A Ray cluster, which queues work and places it. Nothing else imports Ray."""
