FROM default
WORKDIR /app
COPY numbers.txt .
ENV ANSWER_FILE=/app/sum.txt
