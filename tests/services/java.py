"""A JDK and Apache Kafka's jars, installed on first use and cached."""

import os
import shutil
from pathlib import Path

from tests.services.install import get_cached_directory, install_conda_packages
from tests.services.tools import run

KAFKA_VERSION = "4.2.2"  # 4.3 and 4.4.0 can lose committed records: KAFKA-20734.
# These favour start-up time and a small footprint over peak throughput.
JVM_OPTIONS = ["-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]


def install_jdk():
    """Return the prefix that holds `bin/java` and `bin/mvn`."""
    return get_cached_directory(
        "jdk-21", lambda directory: install_conda_packages(directory, "openjdk=21", "maven")
    )


def install_kafka():
    """Return the directory that holds the jars of the broker and its tools."""

    def copy_dependencies(directory):
        # An installed Maven comes first, because it has the machine's mirror and certificates.
        search_path = os.pathsep.join([os.environ["PATH"], str(install_jdk() / "bin")])
        run(
            shutil.which("mvn", path=search_path),
            "--batch-mode",
            f"--file={Path(__file__).with_name('pom.xml')}",
            f"-Dkafka.version={KAFKA_VERSION}",
            f"-DoutputDirectory={directory}",
            "dependency:copy-dependencies",
            env=os.environ | {"PATH": search_path},
        )

    return get_cached_directory(f"kafka-{KAFKA_VERSION}", copy_dependencies)


def build_java_command(main_class, *arguments, system_properties=None):
    """Return the command that runs `main_class` with Kafka's jars on the class path."""
    system_properties = {"org.slf4j.simpleLogger.showDateTime": "true", **(system_properties or {})}
    definitions = [f"-D{name}={value}" for name, value in system_properties.items()]
    java = install_jdk() / "bin" / "java"
    return [java, *JVM_OPTIONS, *definitions, "-cp", install_kafka() / "*", main_class, *arguments]
