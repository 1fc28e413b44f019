import java.io.File;
import java.net.InetSocketAddress;
import org.apache.bookkeeper.conf.ServerConfiguration;
import org.apache.pulsar.metadata.bookkeeper.BKCluster;
import org.apache.zookeeper.server.ServerCnxnFactory;
import org.apache.zookeeper.server.ZooKeeperServer;

/** ZOOKEEPER_PORT BOOKIE_PORT: what the brokers of a cluster share. Pulsar's own ensemble listens on every address. */
public class LaunchPulsarStorage {
    public static void main(String[] args) throws Exception {
        File data = new File("zookeeper");
        ServerCnxnFactory.createFactory(new InetSocketAddress("127.0.0.1", Integer.parseInt(args[0])), 0)
            .startup(new ZooKeeperServer(data, data, 1000));

        ServerConfiguration bookie = new ServerConfiguration();
        bookie.setAllowLoopback(true).setListeningInterface("lo").setAdvertisedAddress("127.0.0.1");
        bookie.setDiskUsageThreshold(0.999f).setDiskUsageWarnThreshold(0.99f);
        bookie.setNettyMaxFrameSizeBytes(5253120);
        BKCluster.builder().baseServerConfiguration(bookie).metadataServiceUri("zk:127.0.0.1:" + args[0])
            .numBookies(1).bkPort(Integer.parseInt(args[1])).dataDir(new File("bookkeeper").getAbsolutePath())
            .clearOldData(false).build();
        System.out.println("testbed: ready");
        Thread.currentThread().join();
    }
}
