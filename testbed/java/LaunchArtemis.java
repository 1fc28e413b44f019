import org.apache.activemq.artemis.core.config.impl.SecurityConfiguration;
import org.apache.activemq.artemis.core.server.ActiveMQServer;
import org.apache.activemq.artemis.core.server.embedded.EmbeddedActiveMQ;
import org.apache.activemq.artemis.spi.core.security.ActiveMQJAASSecurityManager;
import org.apache.activemq.artemis.spi.core.security.jaas.InVMLoginModule;

/** Arguments: the configuration's URL, then a name and a password for each user. */
public class LaunchArtemis {
    public static void main(String[] args) {
        try {
            SecurityConfiguration users = new SecurityConfiguration();
            for (int i = 1; i < args.length; i += 2) {
                users.addUser(args[i], args[i + 1]);
                users.addRole(args[i], "users");
            }
            EmbeddedActiveMQ broker = new EmbeddedActiveMQ().setConfigResourcePath(args[0]);
            broker.setSecurityManager(new ActiveMQJAASSecurityManager(InVMLoginModule.class.getName(), users));
            ActiveMQServer server = broker.start().getActiveMQServer();
            if (!server.isActive() && !server.getHAPolicy().isSharedStore()) {
                throw new IllegalStateException("the broker did not become active");
            }
            System.out.println(server.isActive() ? "testbed: ready" : "testbed: standby");
            Thread.currentThread().join();
        } catch (Throwable error) {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }
}
