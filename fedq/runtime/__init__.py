"""The shell around the protocol logic: MQTT, durable state and worker threads."""
