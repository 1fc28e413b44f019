import java.util.Collection;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.cli.ConnectStandalone;
import org.apache.kafka.connect.connector.Task;
import org.apache.kafka.connect.sink.SinkConnector;
import org.apache.kafka.connect.sink.SinkRecord;
import org.apache.kafka.connect.sink.SinkTask;

/** A Kafka Connect worker, with a sink that drops what it gets. It runs until its input ends. */
public class ConnectPeer extends SinkConnector {
    public static void main(String[] args) throws Exception {
        new Thread(() -> ConnectStandalone.main(args)).start();
        System.in.read();
        Runtime.getRuntime().halt(0);
    }

    public String version() { return "1"; }
    public void start(Map<String, String> settings) {}
    public void stop() {}
    public ConfigDef config() { return new ConfigDef(); }
    public Class<? extends Task> taskClass() { return Drop.class; }
    public List<Map<String, String>> taskConfigs(int most) { return List.of(Map.of()); }

    public static class Drop extends SinkTask {
        public String version() { return "1"; }
        public void start(Map<String, String> settings) {}
        public void stop() {}
        public void put(Collection<SinkRecord> records) {}
    }
}
