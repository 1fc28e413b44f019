import java.time.Instant;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.common.schema.KeyValue;
import org.apache.pulsar.common.schema.KeyValueEncodingType;

/** URL PREFIX: writes to one topic for each type of schema. */
public class TypedProducer {
    public static class Row {
        public String item = "tea";
    }

    public static void main(String[] args) throws Exception {
        try (PulsarClient client = PulsarClient.builder().serviceUrl(args[0]).build()) {
            for (KeyValueEncodingType encoding : KeyValueEncodingType.values()) {
                send(client, args[1] + encoding, Schema.KeyValue(Schema.STRING, Schema.AVRO(Row.class), encoding),
                    new KeyValue<>("42", new Row()));
            }
            send(client, args[1] + "STRING", Schema.STRING, "tea");
            send(client, args[1] + "BOOL", Schema.BOOL, true);
            send(client, args[1] + "INT64", Schema.INT64, 42L);
            send(client, args[1] + "DOUBLE", Schema.DOUBLE, 4.2);
            send(client, args[1] + "INSTANT", Schema.INSTANT, Instant.EPOCH);
            send(client, args[1] + "JSON", Schema.JSON(Row.class), new Row());
            send(client, args[1] + "PROTOBUF_NATIVE", Schema.PROTOBUF_NATIVE(com.google.protobuf.StringValue.class),
                com.google.protobuf.StringValue.of("tea"));
        }
    }

    static <T> void send(PulsarClient client, String topic, Schema<T> schema, T value) throws Exception {
        try (Producer<T> producer = client.newProducer(schema).topic(topic).create()) {
            producer.send(value);
        }
    }
}
