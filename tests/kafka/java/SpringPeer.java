import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.Map;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.kafka.annotation.BackOff;
import org.springframework.kafka.annotation.DltHandler;
import org.springframework.kafka.annotation.EnableKafka;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.annotation.RetryableTopic;
import org.springframework.kafka.config.ConcurrentKafkaListenerContainerFactory;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.DeadLetterPublishingRecoverer;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.kafka.support.KafkaHeaders;
import org.springframework.messaging.handler.annotation.Header;
import org.springframework.scheduling.concurrent.ThreadPoolTaskScheduler;
import org.springframework.util.backoff.FixedBackOff;

/** A Spring service, whose topics all start with "spring-". It runs until its input ends. */
@Configuration
@EnableKafka
public class SpringPeer {
    static String hosts;

    public static void main(String[] args) throws Exception {
        hosts = args[0];
        var context = new AnnotationConfigApplicationContext(SpringPeer.class, Blocking.class, Retrying.class, Letters.class);
        var template = context.getBean(SpringPeer.class).template();
        for (int number = 0; number < 200; number++) {
            template.send("spring-keys", "clé-" + number, "java");
        }
        template.flush();
        System.out.println("ready");
        System.in.read();
        Runtime.getRuntime().halt(0);
    }

    @Bean
    public KafkaTemplate<String, String> template() {
        return new KafkaTemplate<>(new DefaultKafkaProducerFactory<>(
                Map.of("bootstrap.servers", hosts), new StringSerializer(), new StringSerializer()));
    }

    @Bean
    public ThreadPoolTaskScheduler taskScheduler() {
        return new ThreadPoolTaskScheduler();
    }

    @Bean
    public ConcurrentKafkaListenerContainerFactory<String, String> kafkaListenerContainerFactory() {
        var factory = new ConcurrentKafkaListenerContainerFactory<String, String>();
        Map<String, Object> settings = Map.of("bootstrap.servers", hosts, "auto.offset.reset", "earliest");
        factory.setConsumerFactory(
                new DefaultKafkaConsumerFactory<>(settings, new StringDeserializer(), new StringDeserializer()));
        factory.getContainerProperties().setPollTimeout(100);
        factory.setCommonErrorHandler(
                new DefaultErrorHandler(new DeadLetterPublishingRecoverer(template()), new FixedBackOff(0, 1)));
        return factory;
    }

    public static class Blocking {
        @KafkaListener(topics = "spring-blocking", groupId = "billing")
        public void charge(String body) {
            throw new IllegalStateException("card declined");
        }
    }

    public static class Retrying {
        @RetryableTopic(
                attempts = "3",
                backOff = @BackOff(delay = 100, multiplier = 2),
                autoCreateTopics = "false",
                kafkaTemplate = "template")
        @KafkaListener(topics = "spring-retrying", groupId = "shipping")
        public void ship(String body) {
            throw new IllegalStateException("no such address");
        }

        @DltHandler
        public void leave(String body) {}
    }

    public static class Letters {
        @KafkaListener(topics = "spring-python-dlt", groupId = "support")
        public void read(
                String body,
                @Header(KafkaHeaders.RECEIVED_KEY) String key,
                @Header(KafkaHeaders.DLT_ORIGINAL_TOPIC) String topic,
                @Header(KafkaHeaders.DLT_ORIGINAL_CONSUMER_GROUP) String group,
                @Header(KafkaHeaders.DLT_ORIGINAL_PARTITION) int partition,
                @Header(KafkaHeaders.DLT_ORIGINAL_OFFSET) long offset,
                @Header(KafkaHeaders.DLT_ORIGINAL_TIMESTAMP) byte[] timestamp,
                @Header(KafkaHeaders.DLT_ORIGINAL_TIMESTAMP_TYPE) String timestampType,
                @Header(KafkaHeaders.DLT_EXCEPTION_FQCN) String type,
                @Header(KafkaHeaders.DLT_EXCEPTION_MESSAGE) String message,
                @Header(KafkaHeaders.DLT_EXCEPTION_STACKTRACE) String trace) {
            long millis = ByteBuffer.wrap(timestamp).getLong();
            var line = new StringBuilder("letter");
            for (Object field : new Object[] {
                body, key, topic, group, partition, offset, millis, timestampType, type, message, trace
            }) {
                line.append(' ').append(Base64.getEncoder().encodeToString(field.toString().getBytes(StandardCharsets.UTF_8)));
            }
            System.out.println(line);
        }
    }
}
