"""The names of Celery in which a GPU task does not differ. `bridge/worker/differences.py` has the rest."""

AS_UNDER_PREFORK = {
    "options": """
        name bind base lazy filter abstract typing backend queue priority expires serializer compression
        delivery_mode immediate mandatory time_limit soft_time_limit rate_limit ignore_result track_started
        store_errors_even_if_ignored store_eager_result trail send_events throws resultrepr_maxsize
        acks_on_failure_or_timeout acks_on_failure acks_on_timeout max_retries default_retry_delay
        autoretry_for dont_autoretry_for retry_kwargs retry_backoff retry_backoff_max retry_jitter pydantic
        pydantic_strict pydantic_context pydantic_dump_kwargs
    """,
    # A prefix stands for all the settings of one part, such as beat or a result backend.
    "settings": """
        beat_* control_* event_* arangodb_* azureblockblob_* cache_* cassandra_* cosmosdbsql_* couchbase_*
        database_* elasticsearch_* gcs_* mongodb_* redis_* s3_* security_* enable_utc timezone imports
        include broker_url broker_read_url broker_write_url broker_transport broker_host broker_port
        broker_user broker_password broker_vhost broker_use_ssl broker_login_method broker_failover_strategy
        broker_heartbeat broker_heartbeat_checkrate broker_connection_timeout broker_pool_limit
        broker_pool_acquire_timeout broker_native_delayed_delivery_queue_type result_accept_content
        accept_content broker_connection_retry_on_startup
        result_backend result_backend_transport_options result_backend_always_retry
        result_backend_max_retries result_backend_base_sleep_between_retries_ms
        result_backend_max_sleep_between_retries_ms result_cache_max result_compression result_exchange
        result_exchange_type result_expires result_chord_expires result_failure_expires result_persistent
        result_extended result_serializer result_chord_retry_interval result_chord_join_timeout
        task_acks_on_failure_or_timeout task_acks_on_failure task_acks_on_timeout task_always_eager
        task_eager_propagates task_store_eager_result task_annotations task_compression task_serializer
        task_queues task_queue_max_priority task_create_missing_queues task_create_missing_queue_type
        task_create_missing_queue_exchange_type task_default_queue task_default_queue_type
        task_default_exchange task_default_exchange_type task_default_routing_key task_default_delivery_mode
        task_default_rate_limit task_default_priority task_inherit_parent_priority task_ignore_result
        task_store_errors_even_if_ignored task_track_started task_publish_retry task_publish_retry_policy
        task_remote_tracebacks task_send_sent_event task_time_limit task_soft_time_limit
        task_allow_error_cb_on_chord_header worker_agent worker_deduplicate_successful_tasks
        worker_detect_quorum_queues worker_disable_rate_limits worker_enable_remote_control
        worker_hijack_root_logger worker_log_format worker_log_datefmt worker_task_log_format
        worker_task_log_datefmt worker_max_tasks_per_child worker_pool_restarts worker_send_task_events
        worker_state_db worker_timer worker_timer_precision
    """,
    "flags": """
        --hostname --detach --statedb --loglevel --task-events --time-limit --soft-time-limit
        --max-tasks-per-child --include --without-gossip --without-mingle --without-heartbeat
        --heartbeat-interval --beat --schedule-filename --scheduler --pidfile --uid --gid --umask
        --executable
    """,
    "signals": """
        before_task_publish after_task_publish task_sent task_received task_prerun task_postrun task_success
        task_retry task_failure task_internal_error task_revoked import_modules worker_process_init
        worker_process_shutdown worker_ready worker_shutting_down worker_shutdown heartbeat_sent
        setup_logging after_setup_logger after_setup_task_logger beat_init beat_embedded_init
        eventlet_pool_started eventlet_pool_preshutdown eventlet_pool_postshutdown eventlet_pool_apply
    """,
}
