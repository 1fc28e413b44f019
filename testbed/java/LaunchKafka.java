import java.util.Arrays;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;

/** Arguments: the address of a plain listener, and then those of `kafka-storage format`, which end with the file. */
public class LaunchKafka {
    public static void main(String[] args) throws Exception {
        String file = args[args.length - 1];
        if (kafka.tools.StorageTool.execute(Arrays.copyOfRange(args, 1, args.length), System.out) != 0) {
            System.exit(1);
        }
        new Thread(() -> kafka.Kafka.main(new String[] {file})).start();
        // The port opens before the group coordinator has loaded, and consumers need that.
        Map<String, Object> eager =
                Map.of("bootstrap.servers", args[0], "retry.backoff.max.ms", 200, "reconnect.backoff.max.ms", 200);
        try (Admin admin = Admin.create(eager)) {
            while (true) {
                try {
                    admin.listConsumerGroupOffsets("testbed").partitionsToOffsetAndMetadata().get();
                    break;
                } catch (ExecutionException notYet) {
                    Thread.sleep(100);
                }
            }
        }
        System.out.println("testbed: ready");
    }
}
