# `honcho start` runs the ready-made pool. Flower is at http://127.0.0.1:5555, or on FLOWER_PORT.
# Its log says where the password is, unless you set FLOWER_BASIC_AUTH=USER:PASSWORD.
broker: gpuworkers broker
detector: celery -A gpuworkers worker --model detector
indexer: celery -A gpuworkers worker --model indexer
flower: celery -A gpuworkers flower --address=127.0.0.1 --make-password
