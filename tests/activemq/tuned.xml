<beans xmlns="http://www.springframework.org/schema/beans">
  <broker xmlns="http://activemq.apache.org/schema/core" dataDirectory="${data}" useJmx="false" schedulerSupport="true">
    <destinationPolicy><policyMap><policyEntries>
      <policyEntry queue="DLQ.paged.>"/>
      <policyEntry queue="DLQ.short.>" maxBrowsePageSize="7"/>
      <policyEntry queue="DLQ.tight.>" memoryLimit="1mb" producerFlowControl="false" maxBrowsePageSize="9999"/>
      <policyEntry queue="exclusive.>" allConsumersExclusiveByDefault="true"/>
      <policyEntry queue="gated.>" consumersBeforeDispatchStarts="100" timeBeforeDispatchStarts="600000"/>
      <policyEntry queue="unswept.>" expireMessagesPeriod="0"/>
      <policyEntry queue="exclusive.unswept.>" allConsumersExclusiveByDefault="true" expireMessagesPeriod="0"/>
      <policyEntry queue="slow.>">
        <slowConsumerStrategy>
          <abortSlowAckConsumerStrategy checkPeriod="200" maxTimeSinceLastAck="1000" maxSlowDuration="200"/>
        </slowConsumerStrategy>
      </policyEntry>
      <policyEntry queue="full.>" memoryLimit="50kb">
        <pendingQueuePolicy><vmQueueCursor/></pendingQueuePolicy>
      </policyEntry>
    </policyEntries></policyMap></destinationPolicy>
    <!-- No test kills this broker. -->
    <persistenceAdapter><kahaDB directory="${data}/kahadb" journalDiskSyncStrategy="never"/></persistenceAdapter>
    <systemUsage><systemUsage sendFailIfNoSpaceAfterTimeout="1500"/></systemUsage>
    <plugins>
      <statisticsBrokerPlugin/>
      <!-- `plain` gets no statistics. `ann` may use only "open." and its dead letters. -->
      <authorizationPlugin><map><authorizationMap>
        <authorizationEntries>
          <authorizationEntry queue=">" read="admin" write="admin" admin="admin"/>
          <authorizationEntry topic=">" read="admin,plain" write="admin,plain" admin="admin,plain"/>
          <authorizationEntry
            queue="DLQ.>,ActiveMQ.DLQ,Consumer.>,paged.>,short.>,tight.>,exclusive.>,slow.>,open.>"
            read="plain" write="plain" admin="plain"/>
          <authorizationEntry queue="open.>,DLQ.open.>" read="ann" write="ann" admin="ann"/>
          <authorizationEntry topic="ActiveMQ.Advisory.>" read="ann" write="ann" admin="ann"/>
        </authorizationEntries>
        <tempDestinationAuthorizationEntry>
          <tempDestinationAuthorizationEntry read="admin,plain" write="admin,plain" admin="admin,plain"/>
        </tempDestinationAuthorizationEntry>
      </authorizationMap></map></authorizationPlugin>
      <simpleAuthenticationPlugin><users>
        <authenticationUser username="admin" password="secret" groups="admin"/>
        <authenticationUser username="plain" password="secret" groups="plain"/>
        <authenticationUser username="ann" password=${password} groups="ann"/>
      </users></simpleAuthenticationPlugin>
    </plugins>
    <sslContext>
      <sslContext keyStore="${keystore}" keyStorePassword="${keystore_password}" keyStoreType="PKCS12"/>
    </sslContext>
    <transportConnectors>
      <transportConnector name="stomp" uri="stomp://127.0.0.1:${stomp}?transport.tcpNoDelay=true"/>
      <transportConnector name="jms" uri="tcp://127.0.0.1:${jms}"/>
      <transportConnector name="tls" uri="stomp+ssl://127.0.0.1:${tls}?transport.tcpNoDelay=true"/>
      <transportConnector name="wide"
        uri="stomp://127.0.0.1:${wide}?transport.tcpNoDelay=true&amp;wireFormat.maxFrameSize=104857600"/>
      <transportConnector name="narrow"
        uri="stomp://127.0.0.1:${narrow}?transport.tcpNoDelay=true&amp;wireFormat.maxFrameSize=100000"/>
    </transportConnectors>
  </broker>
</beans>
